"""Evaluates a flake offline, against a stand-in for nixpkgs."""

import json
import os
import subprocess

SERVERS = {"postgresql_17", "redis", "garage_2", "wiremock", "apacheKafka", "jre_headless"}
MORE_SERVERS = {"mysql84", "rabbitmq-server", "opensearch", "mailpit"}
# Only attributes that the locked nixpkgs is known to have: any other fails the evaluation.
NIXPKGS = """{
  outputs = { self }: rec {
    python = name: { outPath = name; interpreter = "${name}/bin/python"; };
    postgres = name: {
      outPath = name;
      withPackages = choose: "${name}+${toString (choose (lib.genAttrs [ "pgvector" "postgis" ] (p: p)))}";
    };
    lib.genAttrs = names: f: builtins.listToAttrs (map (name: { inherit name; value = f name; }) names);
    lib.optionalString = condition: text: if condition then text else "";
    lib.makeLibraryPath = builtins.concatStringsSep ":";
    legacyPackages = lib.genAttrs [ "x86_64-linux" "aarch64-linux" "x86_64-darwin" "aarch64-darwin" ] (system:
      lib.genAttrs [ "uv" "gnumake" "zlib" SERVERS ] (name: name) //
      lib.genAttrs [ "python311" "python312" "python313" "python314" ] python // {
        mkShell = attributes: attributes;
        postgresql_17 = postgres "postgresql_17";
        postgresql_16 = postgres "postgresql_16";
        stdenv = { isLinux = builtins.match ".*-linux" system != null; cc.cc.lib = "libstdc++"; };
      });
  };
}""".replace("SERVERS", " ".join(f'"{name}"' for name in SERVERS | MORE_SERVERS))


def nix(flake, *arguments):
    home = flake.parent
    return subprocess.run(
        ["nix", "--offline", "--store", home / "store", *arguments],
        env={
            "PATH": os.environ["PATH"],
            "HOME": home,
            "NIX_CONFIG": f"experimental-features = nix-command flakes\nflake-registry = {home}/none.json",
        },
        capture_output=True,
        text=True,
        timeout=120,
    )


def shells(flake, scheme="path:"):
    nixpkgs = flake.with_name("nixpkgs")
    nixpkgs.mkdir(exist_ok=True)
    (nixpkgs / "flake.nix").write_text(NIXPKGS)
    result = nix(
        flake,
        "eval",
        "--json",
        f"{scheme}{flake}#devShells",
        "--override-input",
        "nixpkgs",
        f"path:{nixpkgs}",
    )
    assert result.returncode == 0, result.stderr
    return {system: shell["default"] for system, shell in json.loads(result.stdout).items()}
