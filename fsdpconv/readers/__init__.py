"""Finding a checkpoint (`finding/`), reading it (a folder for each format), and picking out its weights."""
