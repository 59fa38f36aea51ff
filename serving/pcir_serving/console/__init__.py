"""The files of the console: a page for people, which calls the API as any other client does."""
