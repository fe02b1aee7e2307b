"""What `uncann supported` says: the list of what is emulated (`page.py`), and what a project needs (`project.py`)."""
