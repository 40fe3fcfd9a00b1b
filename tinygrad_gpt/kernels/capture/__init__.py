"""What makes `capture` fast. Its function's Python always runs; only the work on arrays is put off, and recorded."""
