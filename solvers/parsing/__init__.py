"""Lexical parsers for numbers, words and arithmetic, in prose and in solver programs.

They find values and never interpret the meaning of a sentence. The other subpackages of `solvers` build on
them.
"""
