BEGIN TRANSACTION;
CREATE TABLE calls (
            id INTEGER PRIMARY KEY,
            run TEXT NOT NULL REFERENCES runs (id),
            created TEXT NOT NULL,
            purpose TEXT NOT NULL,
            model TEXT NOT NULL,
            is_finished INTEGER NOT NULL,
            flaw TEXT,
            input_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            cost REAL,
            outcome TEXT,
            prompt TEXT NOT NULL,
            reply TEXT NOT NULL
        );
CREATE TABLE candidates (
            id TEXT PRIMARY KEY,
            run TEXT NOT NULL REFERENCES runs (id),
            number INTEGER NOT NULL,
            created TEXT NOT NULL,
            parent TEXT REFERENCES candidates (id),
            operator TEXT NOT NULL,
            note TEXT NOT NULL,
            source TEXT NOT NULL,
            verdict TEXT NOT NULL,
            result TEXT NOT NULL,
            tool_versions TEXT NOT NULL,
            UNIQUE (run, number)
        );
INSERT INTO "candidates" VALUES('48e91195','20261230-063531-ba25',0,'2026-12-30T06:35:31.564773+00:00',NULL,'seed','seed','A = 1
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "cpu", "evidence": "estimated", "basis": "compiled", "time_ms": 4.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.5, "roofline_fraction": 0.125, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('4dc08fb6','20261230-063531-ba25',1,'2026-12-30T06:35:31.584724+00:00','48e91195','step','measured later','A = 2
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "cpu", "evidence": "estimated", "basis": "compiled", "time_ms": 3.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.6666666666666666, "roofline_fraction": 0.16666666666666666, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('cfa0829b','20261230-063531-ba25',2,'2026-12-30T06:35:31.608672+00:00','48e91195','step','rejected','A = 3
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "cpu", "evidence": "estimated", "basis": "compiled", "time_ms": 1.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 2.0, "roofline_fraction": 0.5, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('75adbc0f','20261230-063531-ba25',3,'2026-12-30T06:35:31.628531+00:00','48e91195','step','same source','A=3  # Again.
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "cpu", "evidence": "estimated", "basis": "compiled", "time_ms": 1.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 2.0, "roofline_fraction": 0.5, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
CREATE TABLE measurements (
            id INTEGER PRIMARY KEY,
            candidate TEXT NOT NULL REFERENCES candidates (id),
            created TEXT NOT NULL,
            result TEXT NOT NULL
        );
INSERT INTO "measurements" VALUES(1,'4dc08fb6','2026-12-30T06:35:31.672431+00:00','{"verdict": "correct", "reason": "matches the reference", "target": "cpu", "evidence": "measured", "basis": "compiled", "time_ms": 5.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.4, "roofline_fraction": 0.1, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}');
CREATE TABLE migrated_files (
            run TEXT NOT NULL REFERENCES runs (id),
            path TEXT NOT NULL,
            original TEXT NOT NULL,
            migrated TEXT NOT NULL,
            diff TEXT NOT NULL,
            PRIMARY KEY (run, path)
        );
CREATE TABLE reviews (
            id INTEGER PRIMARY KEY,
            candidate TEXT NOT NULL REFERENCES candidates (id),
            created TEXT NOT NULL,
            decision TEXT,
            comment TEXT NOT NULL
        );
INSERT INTO "reviews" VALUES(1,'cfa0829b','2026-12-30T06:35:31.650801+00:00','rejected','No.');
CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            kind TEXT NOT NULL,
            created TEXT NOT NULL,
            subject TEXT NOT NULL,
            target TEXT,
            settings TEXT NOT NULL,
            result TEXT
        );
INSERT INTO "runs" VALUES('20261230-063531-ba25','evolve','2026-12-30T06:35:31.535039+00:00','my task.py','cpu','{"workload": {"name": "my task.py", "source": "import jax\nCONFIG = {\"rows\": 4096}\ncreate_inputs = lambda: (jax.random.normal(jax.random.key(0), (CONFIG[\"rows\"], 128)), 3.0)\nworkload = lambda x, factor: {\"scaled\": jax.numpy.tanh(x) * factor}\n", "shape": {"rows": 64}, "dtype": null, "seed_source": null, "grad": false}}',NULL);
CREATE TABLE standings (
            id TEXT PRIMARY KEY, run TEXT, number INTEGER, created TEXT, parent TEXT, operator TEXT, note TEXT,
            verdict TEXT, reason TEXT, rule TEXT, kind INTEGER, time_ms REAL, speedup REAL, roofline_fraction REAL,
            decision TEXT, device_verdict TEXT, device_ms REAL
        , basis TEXT);
INSERT INTO "standings" VALUES('48e91195','20261230-063531-ba25',0,'2026-12-30T06:35:31.564773+00:00',NULL,'seed','seed','correct','',NULL,1,4.0,0.5,0.125,NULL,NULL,NULL,'compiled');
INSERT INTO "standings" VALUES('4dc08fb6','20261230-063531-ba25',1,'2026-12-30T06:35:31.584724+00:00','48e91195','step','measured later','correct','',NULL,1,3.0,0.4,0.1,NULL,'correct',5.0,'compiled');
INSERT INTO "standings" VALUES('cfa0829b','20261230-063531-ba25',2,'2026-12-30T06:35:31.608672+00:00','48e91195','step','rejected','correct','',NULL,1,1.0,2.0,0.5,'rejected',NULL,NULL,'compiled');
INSERT INTO "standings" VALUES('75adbc0f','20261230-063531-ba25',3,'2026-12-30T06:35:31.628531+00:00','48e91195','step','same source','correct','',NULL,1,1.0,2.0,0.5,NULL,NULL,NULL,'compiled');
CREATE TABLE verdicts (key TEXT PRIMARY KEY, created TEXT NOT NULL, verdict TEXT NOT NULL);
CREATE INDEX calls_by_purpose ON calls (purpose);
CREATE INDEX standings_by_run ON standings (run, number);
CREATE INDEX calls_by_run ON calls (run, is_finished, input_tokens, output_tokens, cost);
CREATE TRIGGER reviewed AFTER INSERT ON reviews WHEN new.decision IS NOT NULL BEGIN
            UPDATE standings SET decision = new.decision WHERE id = new.candidate;
        END;
CREATE TRIGGER measured AFTER INSERT ON measurements
        WHEN json_extract(new.result, '$.verdict') IN ('correct', 'wrong', 'invalid') BEGIN
            UPDATE standings
            SET device_verdict = json_extract(new.result, '$.verdict'),
                device_ms = json_extract(new.result, '$.time_ms'),
                speedup = json_extract(new.result, '$.speedup'),
                roofline_fraction = json_extract(new.result, '$.roofline_fraction')
            WHERE id = new.candidate;
        END;
CREATE TRIGGER judged AFTER INSERT ON candidates BEGIN 
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, basis, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'), json_extract(result, '$.basis'),
        CASE
            WHEN verdict != 'correct' THEN 6
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 5
            WHEN json_extract(result, '$.time_is_lower_bound')
                THEN iif(json_extract(result, '$.basis') = 'lowered', 4, 3)
            WHEN json_extract(result, '$.evidence') = 'measured' THEN 0
            ELSE iif(json_extract(result, '$.basis') = 'lowered', 2, 1)
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{"reason": ""}' END AS result
        FROM candidates WHERE id = new.id
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, basis, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.basis, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    ); END;
CREATE TRIGGER judged_again AFTER UPDATE ON candidates BEGIN 
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, basis, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'), json_extract(result, '$.basis'),
        CASE
            WHEN verdict != 'correct' THEN 6
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 5
            WHEN json_extract(result, '$.time_is_lower_bound')
                THEN iif(json_extract(result, '$.basis') = 'lowered', 4, 3)
            WHEN json_extract(result, '$.evidence') = 'measured' THEN 0
            ELSE iif(json_extract(result, '$.basis') = 'lowered', 2, 1)
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{"reason": ""}' END AS result
        FROM candidates WHERE id = new.id
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, basis, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.basis, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    ); END;
COMMIT;
PRAGMA user_version = 5;
