"""gunicorn -c deploy/gunicorn.conf.py wsgi:app

The same server as `lastword serve`. Its settings come from LASTWORD_* variables and the file that
LASTWORD_CONFIG names. gunicorn's own, such as `pidfile`, can be added below.
"""

from app.server import gunicorn_options

globals().update(gunicorn_options())
