"""Reading pairs, statements and questions from users' files and data sets, and writing them.

`pairs.py`, `statements.py` and `questions.py` are the readers. Each gets its rows from
`sources.py`, whatever the format, and matches columns to fields with `layouts.py`. `turns.py` then
gathers conversations, `slots.py` fills slots, and `marks.py` and `spans.py` read each prompt with
its spans. `writers.py` writes files that the readers give back unchanged.
"""
