"""Colours and fonts, which look the same on every system."""

from tkinter import font, ttk

WINDOW, PANE, CONTROL, HOVER = "#1b1d23", "#262932", "#343845", "#424757"
TEXT, FAINT, ACCENT, BRIGHT = "#eceef4", "#9299ab", "#3574f0", "#5089f5"
WARNING, WARNING_PANE = "#ffd98a", "#3a3120"
BODY, TITLE = "TkDefaultFont", "TkHeadingFont"


def apply(root):
    font.nametofont(BODY).configure(size=-14)
    font.nametofont(TITLE).configure(size=-19, weight="bold")
    root.configure(bg=WINDOW)
    style = ttk.Style(root)
    style.theme_use("clam")
    style.configure(".", background=WINDOW, font=BODY)
    # Not for all: on Linux, Tk's file dialog has white fields, and shares these styles.
    for name in ("TLabel", "TButton", "TMenubutton"):
        style.configure(name, foreground=TEXT, arrowcolor=TEXT)
    style.map("TMenubutton", background=[("active", HOVER)])
    style.configure("Title.TLabel", font=TITLE)
    style.configure("Faint.TLabel", foreground=FAINT)
    style.configure("Warning.TLabel", foreground=WARNING, background=WARNING_PANE, padding=(12, 8))
    for name, usual, hover in [("TButton", CONTROL, HOVER), ("Accent.TButton", ACCENT, BRIGHT)]:
        style.configure(name, background=usual, padding=(8, 7), width=9, relief="flat")
        style.configure(name, borderwidth=0, focuscolor=FAINT)
        style.map(name, background=[("disabled", PANE), ("active", hover)])
        style.map(name, foreground=[("disabled", "#626879")])
    edges = {"bordercolor": PANE, "lightcolor": ACCENT, "darkcolor": ACCENT}
    style.configure("TProgressbar", background=ACCENT, troughcolor=PANE, arrowsize=8, **edges)
