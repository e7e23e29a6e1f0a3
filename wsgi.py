"""For `gunicorn -c deploy/gunicorn.conf.py wsgi:app`."""

from app.factory import create_app
from app.server import current

app = create_app(*current())
