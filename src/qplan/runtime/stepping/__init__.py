"""The whole model behind one set of calls, and the stages of one plan in order."""
