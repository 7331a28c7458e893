-- A store of format 4, with made-up candidates. Never edit it.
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
INSERT INTO "calls" VALUES(1,'20261229-193735-64fc','2026-12-29T19:37:35.288854+00:00','edit','m',1,NULL,7,9,0.5,NULL,'Why?','Because.');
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
INSERT INTO "candidates" VALUES('1b128571','20261229-193735-64fc',0,'2026-12-29T19:37:35.275307+00:00',NULL,'step','seed','A = 0
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "estimated", "time_ms": 3.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.6666666666666666, "roofline_fraction": 0.16666666666666666, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('531c8cb6','20261229-193735-64fc',1,'2026-12-29T19:37:35.277497+00:00','1b128571','step','lower bound','A = 1
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "estimated", "time_ms": 0.6, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 3.3333333333333335, "roofline_fraction": 0.8333333333333334, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": true, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('db758faa','20261229-193735-64fc',2,'2026-12-29T19:37:35.279235+00:00','1b128571','step','invalid','A = 2
','invalid','{"verdict": "invalid", "reason": "it printed \"evidence\": null", "target": "tpu-v6e", "evidence": "estimated", "time_ms": null, "baseline_ms": null, "roofline_ms": null, "speedup": null, "roofline_fraction": null, "kernel_share": null, "checked_shapes": [], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": null}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('4fd2d12b','20261229-193735-64fc',3,'2026-12-29T19:37:35.280993+00:00','1b128571','step','rejected','A = 3
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "estimated", "time_ms": 1.2000000000000002, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 1.6666666666666665, "roofline_fraction": 0.41666666666666663, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('6025fb43','20261229-193735-64fc',4,'2026-12-29T19:37:35.282611+00:00','1b128571','step','measured later','A = 4
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "estimated", "time_ms": 2.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 1.0, "roofline_fraction": 0.25, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('31d13a38','20261229-193735-64fc',5,'2026-12-29T19:37:35.284416+00:00','1b128571','step','holds NaN','A = 5
','wrong','{"verdict": "wrong", "reason": "differs", "target": "tpu-v6e", "evidence": "estimated", "time_ms": null, "baseline_ms": null, "roofline_ms": null, "speedup": null, "roofline_fraction": null, "kernel_share": null, "checked_shapes": [], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {"error": NaN}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": null}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('163f5d44','20261229-193735-e9e9',0,'2026-12-29T19:37:35.293059+00:00',NULL,'step','measured','A = 6
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "measured", "time_ms": 2.5, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.8, "roofline_fraction": 0.2, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {"estimated_ms": 2.0}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}','{"jax": "1"}');
INSERT INTO "candidates" VALUES('9945391e','20261229-193735-7d79',0,'2026-12-29T19:37:35.296096+00:00',NULL,'step','untimed','A = 7
','correct','{"verdict": "correct", "reason": "matches the reference", "target": "h100", "evidence": null, "time_ms": null, "baseline_ms": null, "roofline_ms": null, "speedup": null, "roofline_fraction": null, "kernel_share": null, "checked_shapes": [], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": null}','{"jax": "1"}');
CREATE TABLE measurements (
            id INTEGER PRIMARY KEY,
            candidate TEXT NOT NULL REFERENCES candidates (id),
            created TEXT NOT NULL,
            result TEXT NOT NULL
        );
INSERT INTO "measurements" VALUES(1,'6025fb43','2026-12-29T19:37:35.287606+00:00','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "measured", "time_ms": 4.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.5, "roofline_fraction": 0.125, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}');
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
INSERT INTO "reviews" VALUES(1,'4fd2d12b','2026-12-29T19:37:35.286234+00:00','rejected','Unreadable.');
CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            kind TEXT NOT NULL,
            created TEXT NOT NULL,
            subject TEXT NOT NULL,
            target TEXT,
            settings TEXT NOT NULL,
            result TEXT
        );
INSERT INTO "runs" VALUES('20261229-193735-64fc','evolve','2026-12-29T19:37:35.273700+00:00','on a TPU','tpu-v6e','{"workload": {"name": "my task.py", "source": "import jax\nCONFIG = {\"rows\": 4096}\ncreate_inputs = lambda: (jax.random.normal(jax.random.key(0), (CONFIG[\"rows\"], 128)), 3.0)\nworkload = lambda x, factor: {\"scaled\": jax.numpy.tanh(x) * factor}\n", "shape": {"rows": 64}, "dtype": null, "seed_source": null, "grad": false}, "seed": 0, "ray_address": null}',NULL);
INSERT INTO "runs" VALUES('20261229-193735-e9e9','evolve','2026-12-29T19:37:35.291442+00:00','on a cluster','tpu-v6e','{"workload": {"name": "my task.py", "source": "import jax\nCONFIG = {\"rows\": 4096}\ncreate_inputs = lambda: (jax.random.normal(jax.random.key(0), (CONFIG[\"rows\"], 128)), 3.0)\nworkload = lambda x, factor: {\"scaled\": jax.numpy.tanh(x) * factor}\n", "shape": {"rows": 64}, "dtype": null, "seed_source": null, "grad": false}, "seed": 0, "ray_address": "auto"}',NULL);
INSERT INTO "runs" VALUES('20261229-193735-7d79','check','2026-12-29T19:37:35.294738+00:00','on a GPU','h100','{"workload": {"name": "my task.py", "source": "import jax\nCONFIG = {\"rows\": 4096}\ncreate_inputs = lambda: (jax.random.normal(jax.random.key(0), (CONFIG[\"rows\"], 128)), 3.0)\nworkload = lambda x, factor: {\"scaled\": jax.numpy.tanh(x) * factor}\n", "shape": {"rows": 64}, "dtype": null, "seed_source": null, "grad": false}}',NULL);
CREATE TABLE standings (
            id TEXT PRIMARY KEY, run TEXT, number INTEGER, created TEXT, parent TEXT, operator TEXT, note TEXT,
            verdict TEXT, reason TEXT, rule TEXT, kind INTEGER, time_ms REAL, speedup REAL, roofline_fraction REAL,
            decision TEXT, device_verdict TEXT, device_ms REAL
        );
INSERT INTO "standings" VALUES('1b128571','20261229-193735-64fc',0,'2026-12-29T19:37:35.275307+00:00',NULL,'step','seed','correct','',NULL,1,3.0,6.66666666666666629659e-01,1.66666666666666657414e-01,NULL,NULL,NULL);
INSERT INTO "standings" VALUES('531c8cb6','20261229-193735-64fc',1,'2026-12-29T19:37:35.277497+00:00','1b128571','step','lower bound','correct','',NULL,2,0.6,3.33333333333333348136e+00,8.3333333333333337034e-01,NULL,NULL,NULL);
INSERT INTO "standings" VALUES('db758faa','20261229-193735-64fc',2,'2026-12-29T19:37:35.279235+00:00','1b128571','step','invalid','invalid','it printed "evidence": null',NULL,4,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "standings" VALUES('4fd2d12b','20261229-193735-64fc',3,'2026-12-29T19:37:35.280993+00:00','1b128571','step','rejected','correct','',NULL,1,1.20000000000000017763e+00,1.66666666666666651863e+00,4.16666666666666629659e-01,'rejected',NULL,NULL);
INSERT INTO "standings" VALUES('6025fb43','20261229-193735-64fc',4,'2026-12-29T19:37:35.282611+00:00','1b128571','step','measured later','correct','',NULL,1,2.0,0.5,0.125,NULL,'correct',4.0);
INSERT INTO "standings" VALUES('31d13a38','20261229-193735-64fc',5,'2026-12-29T19:37:35.284416+00:00','1b128571','step','holds NaN','wrong','',NULL,4,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "standings" VALUES('163f5d44','20261229-193735-e9e9',0,'2026-12-29T19:37:35.293059+00:00',NULL,'step','measured','correct','',NULL,0,2.5,0.8,0.2,NULL,NULL,NULL);
INSERT INTO "standings" VALUES('9945391e','20261229-193735-7d79',0,'2026-12-29T19:37:35.296096+00:00',NULL,'step','untimed','correct','',NULL,3,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE verdicts (key TEXT PRIMARY KEY, created TEXT NOT NULL, verdict TEXT NOT NULL);
INSERT INTO "verdicts" VALUES('key','2026-12-29T19:37:35.290180+00:00','{"verdict": "correct", "reason": "matches the reference", "target": "tpu-v6e", "evidence": "estimated", "time_ms": 3.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 0.6666666666666666, "roofline_fraction": 0.16666666666666666, "kernel_share": 1.0, "checked_shapes": [[[8, 128]]], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": [], "time_is_lower_bound": false, "time_interval_ms": null, "speedup_interval": null, "diagnosis": {}, "cached": false, "confirmed": false, "checked_sizes": [], "roofline": {"flops": 500000000.0, "bytes": 1000000.0, "peak_flops_per_second": 1000000000000.0, "peak_bytes_per_second": 100000000000.0}}');
CREATE INDEX calls_by_purpose ON calls (purpose);
CREATE INDEX standings_by_run ON standings (run, number);
CREATE INDEX calls_by_run ON calls (run, is_finished, input_tokens, output_tokens, cost);
CREATE TRIGGER judged AFTER INSERT ON candidates BEGIN 
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'),
        CASE
            WHEN verdict != 'correct' THEN 4
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 3
            WHEN json_extract(result, '$.time_is_lower_bound') THEN 2
            ELSE json_extract(result, '$.evidence') != 'measured'
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{"reason": ""}' END AS result
        FROM candidates WHERE id = new.id
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    ); END;
CREATE TRIGGER judged_again AFTER UPDATE ON candidates BEGIN 
    INSERT INTO standings (
        id, run, number, created, parent, operator, note, verdict, reason, rule, kind, time_ms, speedup,
        roofline_fraction
    )
    SELECT id, run, number, created, parent, operator, substr(note, 1, 500), verdict,
        CASE verdict WHEN 'correct' THEN '' ELSE substr(json_extract(result, '$.reason'), 1, 500) END,
        json_extract(result, '$.diagnosis.rule'),
        CASE
            WHEN verdict != 'correct' THEN 4
            WHEN json_extract(result, '$.time_ms') IS NULL THEN 3
            WHEN json_extract(result, '$.time_is_lower_bound') THEN 2
            ELSE json_extract(result, '$.evidence') != 'measured'
        END,
        json_extract(result, '$.time_ms'), json_extract(result, '$.speedup'),
        json_extract(result, '$.roofline_fraction')
    FROM (
        SELECT id, run, number, created, parent, operator, note, verdict,
            CASE WHEN json_valid(result) THEN result ELSE '{"reason": ""}' END AS result
        FROM candidates WHERE id = new.id
    ) WHERE true
    ON CONFLICT (id) DO UPDATE SET (verdict, reason, rule, kind, time_ms, speedup, roofline_fraction) = (
        excluded.verdict, excluded.reason, excluded.rule, excluded.kind, excluded.time_ms,
        iif(device_verdict IS NULL, excluded.speedup, speedup),
        iif(device_verdict IS NULL, excluded.roofline_fraction, roofline_fraction)
    ); END;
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
COMMIT;
PRAGMA user_version = 4;
