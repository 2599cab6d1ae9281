"""The fee store's formats. Each script turns the one before into the next."""

_FIRST_FORMAT = """
CREATE TABLE state (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
CREATE TABLE fees (seq INTEGER PRIMARY KEY AUTOINCREMENT, app TEXT NOT NULL, event TEXT NOT NULL);
CREATE TABLE backlog (app TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE keys (
    id BLOB NOT NULL UNIQUE, call_id TEXT NOT NULL, request BLOB, expires REAL NOT NULL
);
CREATE INDEX keys_by_age ON keys (expires);
CREATE TABLE kept (
    id BLOB NOT NULL UNIQUE, owed INTEGER NOT NULL, expires REAL NOT NULL, size INTEGER NOT NULL,
    content BLOB NOT NULL
);
CREATE INDEX kept_by_age ON kept (owed, expires);
CREATE TABLE used (id BLOB PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX used_by_age ON used (expires);
CREATE TABLE spent_ids (id INTEGER PRIMARY KEY, expires INTEGER NOT NULL, names BLOB NOT NULL);
CREATE INDEX spent_ids_by_age ON spent_ids (expires);
INSERT INTO state VALUES ('keys', 0), ('kept_bytes', 0), ('epoch', lower(hex(randomblob(16))));
CREATE TRIGGER key_added AFTER INSERT ON keys BEGIN
    UPDATE state SET value = value + 1 WHERE name = 'keys'; END;
CREATE TRIGGER key_removed AFTER DELETE ON keys BEGIN
    UPDATE state SET value = value - 1 WHERE name = 'keys'; END;
CREATE TRIGGER kept_added AFTER INSERT ON kept BEGIN
    UPDATE state SET value = value + new.size WHERE name = 'kept_bytes'; END;
CREATE TRIGGER kept_removed AFTER DELETE ON kept BEGIN
    UPDATE state SET value = value - old.size WHERE name = 'kept_bytes'; END;
"""
_SECOND_FORMAT = """
CREATE TABLE balances (
    payer TEXT PRIMARY KEY, spendable INTEGER NOT NULL, generation INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE owners (app TEXT PRIMARY KEY, payer TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE queued (
    payer TEXT, app TEXT, credits INTEGER NOT NULL, PRIMARY KEY (payer, app)
) WITHOUT ROWID;
CREATE TABLE acknowledged (payer TEXT PRIMARY KEY, credits INTEGER NOT NULL) WITHOUT ROWID;

ALTER TABLE keys ADD COLUMN app TEXT NOT NULL DEFAULT '';
ALTER TABLE keys ADD COLUMN payer INTEGER NOT NULL DEFAULT 0;
ALTER TABLE keys ADD COLUMN number INTEGER NOT NULL DEFAULT 0;
ALTER TABLE kept ADD COLUMN app TEXT NOT NULL DEFAULT '';
ALTER TABLE kept ADD COLUMN payer INTEGER NOT NULL DEFAULT 0;
CREATE INDEX kept_by_owner ON kept (app, payer) WHERE owed = 0;
CREATE TABLE shares (
    name TEXT, app TEXT, payer INTEGER, amount INTEGER NOT NULL, PRIMARY KEY (name, app, payer)
) WITHOUT ROWID;
INSERT INTO shares
    SELECT name, '', 0, value FROM state WHERE name IN ('keys', 'kept_bytes') AND value;
INSERT INTO shares SELECT * FROM (SELECT 'keys', '*', 0, count(*) AS n FROM used) WHERE n;
DELETE FROM state WHERE name IN ('keys', 'kept_bytes');
DROP TRIGGER key_added;
DROP TRIGGER key_removed;
DROP TRIGGER kept_added;
DROP TRIGGER kept_removed;
"""
_THIRD_FORMAT = """
CREATE TABLE api_keys (cap TEXT PRIMARY KEY, key TEXT NOT NULL) WITHOUT ROWID;
ALTER TABLE keys ADD COLUMN credits INTEGER NOT NULL DEFAULT 0;
"""
# `upgrade.py` then moves the fees, since one transaction could need more room than the disk has.
_FOURTH_FORMAT = """
CREATE TABLE batches (
    last INTEGER PRIMARY KEY, count INTEGER NOT NULL, app TEXT NOT NULL, by_payer TEXT NOT NULL,
    events BLOB NOT NULL
);
INSERT INTO state VALUES ('acknowledged', coalesce(
    (SELECT min(seq) - 1 FROM fees), (SELECT seq FROM sqlite_sequence WHERE name = 'fees'), 0));
DELETE FROM backlog;

CREATE TABLE packs (id INTEGER PRIMARY KEY, names TEXT NOT NULL);
CREATE TABLE kept_names (name TEXT PRIMARY KEY, pack INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE staged (id INTEGER PRIMARY KEY, expires REAL NOT NULL, packs BLOB NOT NULL);
INSERT INTO state VALUES ('filed', 0);
CREATE TRIGGER pack_removed AFTER DELETE ON kept BEGIN
    DELETE FROM kept_names WHERE pack = old.id
        AND name IN (SELECT value FROM packs, json_each(names) WHERE packs.id = old.id);
    DELETE FROM packs WHERE id = old.id;
END;
"""
MIGRATIONS = (_FIRST_FORMAT, _SECOND_FORMAT, _THIRD_FORMAT, _FOURTH_FORMAT)
FORMAT_VERSION = len(MIGRATIONS)
