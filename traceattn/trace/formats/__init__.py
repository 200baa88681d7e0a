"""What is stored, or passed from the recorder to the reader: the recording and benchmark rows."""
