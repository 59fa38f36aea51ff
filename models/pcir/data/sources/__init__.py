"""The kinds of DATA: a table, a folder and an array file. Each gives a `Dataset`."""
