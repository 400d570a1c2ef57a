"""A teacher with another tokenizer: the tokens in which it reads an answer, and its scores at the student's tokens."""
