"""What every handler builds on.

context.py      `Context`: the analysis of one file, and the means to rewrite any part of it
templates.py    fitting a call to a row's signature, and filling in its template
precedence.py   when new code needs brackets
whitespace.py   changing arguments and parameters while keeping their layout
"""
