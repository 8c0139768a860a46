// Included before every source.
