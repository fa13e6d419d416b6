"""The intermediate representations: operations, expressions, programs, fragments and plans."""
