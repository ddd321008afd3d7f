"""Moving large arrays to and from files: few system calls, on several threads."""
