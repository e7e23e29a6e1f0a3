"""The two ways in which things go wrong: for one request, or for the whole server at start."""


class RequestError(Exception):
    """Ends one request. It carries its own status, so that nothing has to read the wording."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_request", status: int = 400):
        super().__init__(message, param, code, status)
        self.message, self.param, self.code, self.status = message, param, code, status


def unavailable(message: str, code: str) -> RequestError:
    """503 promises that the job never started, so a proxy or a client may safely send it again."""
    return RequestError(message, code=code, status=503)


def shutting_down() -> RequestError:
    return unavailable("The server is shutting down.", "shutting_down")


def interrupted(message: str, code: str) -> RequestError:
    """500 is for a job that may have generated tokens, and so must not be sent again unasked."""
    return RequestError(message, code=code, status=500)


class StartupError(Exception):
    """A fault in the settings, the model or the machine, worded for the operator."""
