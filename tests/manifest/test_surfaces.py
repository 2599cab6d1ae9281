import pytest

from tests.support.manifests import manifest_of, tool
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.label import STATIC_LABEL, read_labels
from tollhouse.manifest.surfaces import Surface

STATIC = Surface(public=False)
SURFACES = manifest_of(
    surfaces={
        "static": ["/", "/assets"],
        "public": [
            {"method": "POST", "path": "/hooks/"},
            {"method": "POST", "path": "/hooks/signed", "headers": ["X-Signature"]},
        ],
        "cors": "*",
        "limits": {"rps": 0.5},
    }
).surfaces


@pytest.mark.parametrize(
    ("method", "path", "surface"),
    [
        ("GET", "/", STATIC),
        ("HEAD", "/assets", STATIC),
        ("GET", "/assets/a%20b.css", STATIC),
        ("GET", "/healthz", STATIC),
        ("POST", "/.well-known/x", STATIC),
        ("POST", "/hooks/a", Surface(True)),
        ("POST", "/hooks/signed", Surface(True, frozenset([b"x-signature"]))),
        ("POST", "/assets/a", None),
        ("POST", "/healthz", None),
        ("GET", "/hooks/a", None),
        ("POST", "/hooks", None),
        *(
            ("GET", path, None)
            for path in (
                *("/assets/../api/x", "/assetsX", "/Assets/a", "/api/../assets/a", "/index.html"),
                *("/assets/..;/api", "/assets/%2e%2e/api", "/assets/..\\api", "/assets/%zz"),
                *("/assets/a%2Fb/../../api", "/.well-known/../api"),
            )
        ),
    ],
)
def test_matching(method, path, surface):
    assert SURFACES.match(method, path) == surface


def test_settings_and_their_description():
    assert (SURFACES.cors_open, SURFACES.rps, SURFACES.burst) == (True, 0.5, 50)
    assert manifest_of(surfaces=SURFACES.describe()).surfaces == SURFACES
    assert manifest_of().surfaces.describe() is None


def test_the_prefix_label_adds_static_paths():
    surfaces = read_labels({STATIC_LABEL: "/ui/, /img,"}).surfaces
    assert surfaces.describe()["static"] == ["/ui/", "/img"]
    with pytest.raises(ManifestError, match="never static"):
        read_labels({STATIC_LABEL: "/API/v1"})


def public(path, method="GET", **more):
    return {"public": [{"method": method, "path": path, **more}]}


@pytest.mark.parametrize(
    ("surfaces", "cause"),
    [
        ({"static": ["assets"]}, "plain path"),
        ({"static": ["/a/../b"]}, "plain path"),
        ({"static": [f"/{n}" for n in range(257)]}, "more than 256"),
        ({"statics": []}, "unknown"),
        ({"cors": "https://a.example"}, "cors"),
        ({"limits": {"rps": 0}}, "rps"),
        ({"limits": {"burst": True}}, "burst"),
        (public("/"), "below the root"),
        (public("/a", "OPTIONS"), "method"),
        (public("/__privasys/attest"), "manager's own"),
        (public("/privasys/"), "manager's own"),
        (public("/a", headers=["COOKIE"]), "may not name"),
        (public("/a", headers=["X_App_Auth"]), "may not name"),
        (public("/a", headers=["a b"]), "header names"),
        ({"static": ["/Paid"]}, 'covers the tool "/paid/browse"'),
        (public("/paid/browse.json"), 'covers the tool "/paid/browse"'),
        (public("/users/7/"), 'covers the tool "/users/{id}/mail"'),
        (public("/setup"), "covers the configure route"),
    ],
)
def test_declarations_that_fail_the_load(surfaces, cause):
    tools = tool("/paid/browse", 5), tool("/users/{id}/mail", auth="owner")
    with pytest.raises(ManifestError, match=cause):
        manifest_of(*tools, configure={"endpoint": "/setup"}, surfaces=surfaces)
