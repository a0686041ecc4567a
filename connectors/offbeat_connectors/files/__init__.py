"""Files and folders of readings, a bounded number of rows at a time; and writing results safely.

`opening` gives a file's lines, `header` and `delimited` make rows of them, `sheets` makes columns of those or of a
workbook or Parquet file, and `tables` makes readings of the columns. `reading` is the way in.
"""
