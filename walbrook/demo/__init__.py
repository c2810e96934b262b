"""`walbrook demo`: a small shop, and a tour of the pipeline that follows it."""
