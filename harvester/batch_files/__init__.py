"""Reads other systems' job files. Each reader is a pure translation from text to a `JobPlan`.

Every line of a file is honoured with its original meaning, or passed over with one notice because it cannot
affect the result, or refused with its line number and what to do instead.
"""
