"""The command line and the page that it writes."""
