-- A dump of a store in format 3. It is never regenerated.
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE batches (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            owner BLOB NOT NULL,
            expires_at REAL, -- Null until it has ended.
            json TEXT NOT NULL
        );
CREATE TABLE chunks (number INTEGER PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "chunks" VALUES(1,X'7175657374696F6E0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000');
INSERT INTO "chunks" VALUES(2,X'616E7377657200000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000');
INSERT INTO "chunks" VALUES(3,X'7B7D0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000');
CREATE TABLE files (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            owner BLOB NOT NULL,
            expires_at REAL NOT NULL,
            json TEXT NOT NULL
        );
CREATE TABLE free_chunks (position INTEGER PRIMARY KEY, number INTEGER NOT NULL);
CREATE TABLE items (
            number INTEGER PRIMARY KEY,
            parent INTEGER,
            digest BLOB NOT NULL UNIQUE, -- Of the owner, this item and all before it.
            owner BLOB NOT NULL,
            id TEXT UNIQUE, -- Null if the caller chose the item's id.
            json BLOB NOT NULL
        , chunks TEXT NOT NULL DEFAULT '[]');
INSERT INTO "items" VALUES(1,NULL,X'07F87D047F22921A2AF096D88353A7FA1529BEB249260B5C986C5B56CA8889DF',X'6F',NULL,X'','[1]');
INSERT INTO "items" VALUES(2,1,X'BDA60524FD50D5ED1EE428D3C1D618FC4CD3CB4C5E00D8334881510AF2962FE9',X'6F',NULL,X'','[2]');
CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            owner BLOB NOT NULL,
            stored_at REAL NOT NULL,
            last_input INTEGER,
            last_item INTEGER,
            json BLOB NOT NULL
        , chunks TEXT NOT NULL DEFAULT '[]');
INSERT INTO "responses" VALUES('a',X'6F',1798722738.0,1,2,X'','[3]');
CREATE TABLE usage (
            kind TEXT NOT NULL,
            owner BLOB NOT NULL,
            bytes INTEGER NOT NULL,
            PRIMARY KEY (kind, owner)
        ) WITHOUT ROWID;
INSERT INTO "usage" VALUES('responses',X'6F',2136);
CREATE INDEX items_by_parent ON items (parent);
CREATE INDEX responses_by_age ON responses (stored_at);
CREATE INDEX responses_by_last_item ON responses (last_item);
CREATE INDEX batches_by_expiry ON batches (expires_at);
CREATE TRIGGER free_chunks_of_responses AFTER DELETE ON responses BEGIN
            UPDATE chunks SET data = zeroblob(496)
            WHERE number IN (SELECT value FROM json_each(old.chunks));
            INSERT INTO free_chunks (number) SELECT value FROM json_each(old.chunks);
        END;
CREATE TRIGGER free_chunks_of_items AFTER DELETE ON items BEGIN
            UPDATE chunks SET data = zeroblob(496)
            WHERE number IN (SELECT value FROM json_each(old.chunks));
            INSERT INTO free_chunks (number) SELECT value FROM json_each(old.chunks);
        END;
CREATE TRIGGER responses_on_INSERT_responses AFTER INSERT ON responses BEGIN 
            INSERT INTO usage SELECT 'responses', new.owner, +(length(new.json) + 512 * json_array_length(new.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER responses_on_DELETE_responses AFTER DELETE ON responses BEGIN 
            INSERT INTO usage SELECT 'responses', old.owner, -(length(old.json) + 512 * json_array_length(old.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER responses_on_UPDATE_responses AFTER UPDATE ON responses BEGIN 
            INSERT INTO usage SELECT 'responses', old.owner, -(length(old.json) + 512 * json_array_length(old.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'responses', new.owner, +(length(new.json) + 512 * json_array_length(new.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER responses_on_INSERT_items AFTER INSERT ON items BEGIN 
            INSERT INTO usage SELECT 'responses', new.owner, +(length(new.json) + 512 * json_array_length(new.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER responses_on_DELETE_items AFTER DELETE ON items BEGIN 
            INSERT INTO usage SELECT 'responses', old.owner, -(length(old.json) + 512 * json_array_length(old.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER responses_on_UPDATE_items AFTER UPDATE ON items BEGIN 
            INSERT INTO usage SELECT 'responses', old.owner, -(length(old.json) + 512 * json_array_length(old.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'responses', new.owner, +(length(new.json) + 512 * json_array_length(new.chunks) + 200) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_INSERT_files AFTER INSERT ON files BEGIN 
            INSERT INTO usage SELECT 'files', new.owner, +(max(json_extract(new.json, '$.bytes'), 4096)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_DELETE_files AFTER DELETE ON files BEGIN 
            INSERT INTO usage SELECT 'files', old.owner, -(max(json_extract(old.json, '$.bytes'), 4096)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_UPDATE_files AFTER UPDATE ON files BEGIN 
            INSERT INTO usage SELECT 'files', old.owner, -(max(json_extract(old.json, '$.bytes'), 4096)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'files', new.owner, +(max(json_extract(new.json, '$.bytes'), 4096)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_INSERT_batches AFTER INSERT ON batches BEGIN 
            INSERT INTO usage SELECT 'files', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_DELETE_batches AFTER DELETE ON batches BEGIN 
            INSERT INTO usage SELECT 'files', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER files_on_UPDATE_batches AFTER UPDATE ON batches BEGIN 
            INSERT INTO usage SELECT 'files', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'files', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_INSERT_files AFTER INSERT ON files BEGIN 
            INSERT INTO usage SELECT 'rows', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_DELETE_files AFTER DELETE ON files BEGIN 
            INSERT INTO usage SELECT 'rows', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_UPDATE_files AFTER UPDATE ON files BEGIN 
            INSERT INTO usage SELECT 'rows', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'rows', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_INSERT_batches AFTER INSERT ON batches BEGIN 
            INSERT INTO usage SELECT 'rows', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_DELETE_batches AFTER DELETE ON batches BEGIN 
            INSERT INTO usage SELECT 'rows', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE TRIGGER rows_on_UPDATE_batches AFTER UPDATE ON batches BEGIN 
            INSERT INTO usage SELECT 'rows', old.owner, -(2 * length(old.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        
            INSERT INTO usage SELECT 'rows', new.owner, +(2 * length(new.json)) 
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
         END;
CREATE INDEX responses_by_owner ON responses (owner, stored_at);
CREATE INDEX files_by_expiry ON files (expires_at);
COMMIT;
