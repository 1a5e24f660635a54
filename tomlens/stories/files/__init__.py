"""Users' files, frames and data sets as pairs, statements and questions, and back."""
