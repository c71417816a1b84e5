"""Test which parameters an OpenAI-compatible endpoint really applies."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the endpoint, such as http://localhost:8000")
    parser.add_argument("--model", help="the model to test (default: the only one listed)")
    parser.add_argument("--api-key", metavar="KEY", help="sent as a bearer token")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from endturn.client.check.survey import survey

    report = survey(args.url, args.model, args.api_key)
    print(report.as_json() if args.json else report.as_text())
    return 1 if report.ignored else 0
