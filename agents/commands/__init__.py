"""One module for each command of `replay`. Each imports what is heavy only when it runs."""
