"""Reading pairs, statements and questions from users' files and data sets, and writing them."""
