"""The HTML report, and the page of results that every command writes."""
