"""The parts of the command line: its errors, and the files that it reads and writes."""
