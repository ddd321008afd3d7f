"""The `jfmerge` commands. Only this package prints or exits.

`main.py` is the entry, `app.py` lists the commands, and `options.py` holds the flags that they
share. A command imports its work only when it runs, so that the command line starts without NumPy.
"""
