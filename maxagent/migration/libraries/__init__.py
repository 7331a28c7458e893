"""Following a model into the installed libraries that `--include` names."""
