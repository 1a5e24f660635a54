"""The behavioural tests as text and arithmetic: what is asked of a subject, and what is counted."""
