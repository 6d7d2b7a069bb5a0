"""`--deep`: real imports, then a save and a resume, each in a child process with a time limit."""
