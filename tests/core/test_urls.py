from seamkit.core.urls import hosts_of, login_of, with_hosts, with_login, with_path, without_login

URL = "mongodb://a%40b:p%2Fw@one:1,[::1]:2/db?x=a@b"


def test_parts_are_read():
    assert (login_of(URL), hosts_of(URL)) == (("a@b", "p/w"), "one:1,[::1]:2")
    assert login_of("redis://host") == ("", "")


def test_one_part_is_replaced_and_the_others_stay():
    assert with_hosts(URL, "h:3") == "mongodb://a%40b:p%2Fw@h:3/db?x=a@b"
    assert with_login(URL, "u:", "@/") == "mongodb://u%3A:%40%2F@one:1,[::1]:2/db?x=a@b"
    assert without_login(URL) == "mongodb://one:1,[::1]:2/db?x=a@b"
    assert with_path(URL, "/other") == "mongodb://a%40b:p%2Fw@one:1,[::1]:2/other?x=a@b"
