EDITS = []
