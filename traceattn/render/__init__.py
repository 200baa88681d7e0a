"""Terminal, Markdown, HTML, plotly figures and notebook display. Lays results out and computes nothing."""
