"""Reports that arrive by themselves: as files, on oomwatch's own output, and by webhook."""
