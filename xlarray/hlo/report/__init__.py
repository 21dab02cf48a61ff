"""Reports describe a module to users as values, as text, as JSON and as a page.

Each report gives its lists as `tables.Table`s, which the terminal and the page both show.
"""
