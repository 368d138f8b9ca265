"""A minimal HTTP client for polling a server, such as Flower, that a test has started."""

import base64
import json
import urllib.error
import urllib.request


def fetch_json(url, password=None):
    """GET `url`, with Basic authentication as the user "synapse" if `password` is given.

    Returns:
        The parsed JSON body, the status code of an error response, or None if the connection failed.
    """
    headers = {"Authorization": "Basic " + base64.b64encode(f"synapse:{password}".encode()).decode()}
    request = urllib.request.Request(url, headers=headers if password else {})
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None
