"""What netpick shows and saves: log lines, reports, files and the catalogue of codes. Touches stderr and files."""
