"""One file for each format that holds arrays, and telling them apart."""
