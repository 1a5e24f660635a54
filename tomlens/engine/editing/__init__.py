"""From a user's edits to changes at tokens, and to hooks on the user's own calls."""
