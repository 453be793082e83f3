"""Text that a spreadsheet, LaTeX or a browser would take for code."""

HOSTILE = "=cmd|<b>x_1</b> & $\\bad{$ 50%"
SCRIPT = "</script><script>document.title=1</script><img src=x onerror=document.title=2>\n"
