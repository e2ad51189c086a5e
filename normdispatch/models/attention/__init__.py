"""The substitutions for attention: as spelt out in steps, and as the functions of Paddle and the libraries."""
