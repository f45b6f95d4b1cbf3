"""A program that prints why a conda channel does not answer, or nothing if it does.

An idle agent runs it every hour, so it imports none of Harvester's modules, and py-rattler only if it must.

Usage: python probe.py SECONDS < ADDRESS_OR_NAME
"""

import base64
import http.client
import sys
import urllib.parse
import urllib.request


def why_it_fails(channel: str, timeout_s: float) -> str:
    if "://" not in channel:
        from rattler import Channel

        channel = Channel(channel).base_url
    parts = urllib.parse.urlsplit(f"{channel.rstrip('/')}/noarch/repodata.json")
    login, _, host = parts.netloc.rpartition("@")
    try:
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), method="HEAD")
        request.add_header("User-Agent", "harvester")
        if login:
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {encoded}")
        urllib.request.urlopen(request, timeout=timeout_s).close()
    except OSError as error:
        return str(getattr(error, "reason", error))
    except (ValueError, http.client.HTTPException) as error:  # Its text may quote a token in the address.
        return type(error).__name__
    return ""


if __name__ == "__main__":
    print(why_it_fails(sys.stdin.read(), float(sys.argv[1])))
