from gradhooks.telemetry.places import users_line


def test_the_users_line_is_not_in_a_frozen_module():
    """`python -m` and every import put such frames on the stack."""
    seen = []
    library = compile("import sys; seen.append(users_line(sys._getframe()))", "<frozen runpy>", "exec")
    script = compile("\nexec(library)", "train.py", "exec")
    exec(script, {"library": library, "seen": seen, "users_line": users_line})
    assert seen == ["train.py:2 in <module>"]
