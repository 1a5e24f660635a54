"""The general methods. Each folder holds one method's code, result, figures and command."""
