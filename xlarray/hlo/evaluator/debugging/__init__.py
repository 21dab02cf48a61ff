"""What `xlarray hlo run` needs: arguments by name, the search for a NaN, and comparing."""
