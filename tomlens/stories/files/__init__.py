"""Reading pairs, statements and questions from users' files and data sets, and writing them.

`pairs.py`, `statements.py` and `questions.py` are the readers. Each gets its rows from
`sources.py`, whatever the format, and matches columns to fields with `layouts.py`. `writers.py`
writes files that they read back.
"""
