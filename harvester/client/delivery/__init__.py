"""Brings a job's changes into a local folder, so that it ends up as a local run would have left it.

`bring_back` is where that starts. `plan` compares the result with the folder and decides every change.
`write_results` downloads the new files and then makes all of those changes or none. What the job deleted goes
to the `trash`, and `receipts` remember what earlier fetches of the same job have done.
"""
