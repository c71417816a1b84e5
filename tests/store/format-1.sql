-- A dump of a store in format 1. It is never regenerated.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE items (
            number INTEGER PRIMARY KEY,
            parent INTEGER,
            digest BLOB NOT NULL UNIQUE, -- Of the owner, this item and all before it.
            owner BLOB NOT NULL,
            id TEXT UNIQUE, -- Null if the caller chose the item's id.
            json BLOB NOT NULL
        );
INSERT INTO "items" VALUES(1,NULL,X'BA2DAED9B288B73B8F34636722EC0CD63A708E26EA43B0665050272E66A916DD',X'','msg_1',X'7B22726F6C65223A2275736572222C22636F6E74656E74223A224869227D');
INSERT INTO "items" VALUES(2,1,X'932CE1E7A50257E8C2028CDAA32DA51CEB91F2EE50FC05BA4030AC5CF94A71A4',X'','msg_2',X'7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A2248656C6C6F227D');
CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            owner BLOB NOT NULL,
            stored_at REAL NOT NULL,
            last_input INTEGER,
            last_item INTEGER,
            json BLOB NOT NULL
        );
INSERT INTO "responses" VALUES('resp_1',X'',1.79831958058335614203e+09,1,2,X'7B226964223A22726573705F31227D');
CREATE INDEX items_by_parent ON items (parent);
CREATE INDEX responses_by_age ON responses (stored_at);
CREATE INDEX responses_by_last_item ON responses (last_item);
COMMIT;
