"""Reads and replaces the parts of a server's URL. Logins are percent-encoded here, and nowhere else."""

from urllib.parse import quote, unquote, urlsplit


def login_of(url: str) -> tuple[str, str]:
    """The user and the password, decoded. Each is empty where the URL has none."""
    parts = urlsplit(url)
    return unquote(parts.username or ""), unquote(parts.password or "")


def hosts_of(url: str) -> str:
    """What stands between the login and the path: `host:port`, or several of those with commas."""
    return urlsplit(url).netloc.rpartition("@")[2]


def with_hosts(url: str, hosts: str) -> str:
    """The URL with another `host:port`, and the same login."""
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}{hosts}").geturl()


def with_login(url: str, user: str, password: str) -> str:
    """The URL with another user and password."""
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    return urlsplit(url)._replace(netloc=f"{login}@{hosts_of(url)}").geturl()


def without_login(url: str) -> str:
    """The URL with no user and no password."""
    return urlsplit(url)._replace(netloc=hosts_of(url)).geturl()


def with_path(url: str, path: str) -> str:
    """The URL with another path, which is given as it is to stand there."""
    return urlsplit(url)._replace(path=path).geturl()
